"""The graph IR: typed ops on a networkx graph. It says what is computed, never how."""
