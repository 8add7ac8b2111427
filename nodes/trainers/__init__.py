"""`attach`: a framework's own trainer as one worker of many."""
