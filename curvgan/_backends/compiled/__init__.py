"""The ``compiled`` backend, which hands a game's loss to the compiler."""
