"""What the probes so far prove. Start with `tally.py`."""
