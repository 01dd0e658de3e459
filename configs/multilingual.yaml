# An encoder whose languages share one embedding space, so that rows in one language serve the others.
model_name_or_path: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
word_scores: false  # TF-IDF knows only the words of the training language
