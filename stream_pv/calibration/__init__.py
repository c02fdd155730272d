"""The statistics: windows of labelled scores, p-values, and the decisions they support."""
