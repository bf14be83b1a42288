"""Each module yields tables that time seqkern beside other libraries."""
