"""Data sets: finding images (`sources`), decoding them (`images`), and batching (`batches`)."""
