"""Language models behind one protocol: our own decoder, or any other through transformers."""
