"""Methods by rates by seeds, at equal cost."""
