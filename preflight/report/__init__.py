"""Drawing corpora, plans and verdicts: terminal, JSON, plots and HTML."""
