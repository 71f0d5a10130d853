"""Safe reading and writing of files: gzip, text encodings, pickles and atomic writes."""
