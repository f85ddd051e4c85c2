"""Where the two apps run. Only this package touches Flower's private names."""
