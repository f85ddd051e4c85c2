"""The only package that imports Flower or Ray: their apps, grids, SuperLink and SuperNode."""
