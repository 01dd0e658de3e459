# A larger English encoder: more accurate than the default one, and about seven times as slow.
model_name_or_path: sentence-transformers/all-mpnet-base-v2
