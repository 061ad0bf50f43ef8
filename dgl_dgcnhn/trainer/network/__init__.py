"""The DGCN-HN layer, network and losses."""
