"""The sections of the ATEM report. Each `create_*_sections` function also stores its numbers in the summary."""
