"""One reader of radiographs, for training, adapting and segmenting alike."""
