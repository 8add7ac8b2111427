"""`syncline demo`: a small network on several worker processes."""
