"""Dense GEMMs: their shapes in logs, tables and models, and the tables that hold tuned kernels for them."""
