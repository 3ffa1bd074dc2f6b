"""Quality metrics and reports for denoised volumes."""
