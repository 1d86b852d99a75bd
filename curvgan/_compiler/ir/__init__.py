"""The records that all of the compiler's stages share."""
