"""Running a workload under a meter: calibration and confirmation."""
