"""The two apps on separate machines, over Flower's SuperLink and SuperNodes."""
