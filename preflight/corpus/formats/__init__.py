"""Readers for inputs other than lhotse cut manifests. Each gives the scanner the same records."""
