"""From the keywords or flags that a caller gives to the complete settings of a run."""
