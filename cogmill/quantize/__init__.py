"""`cogmill quantize`: calibration text, and gptqmodel run on it in a process of its own."""
