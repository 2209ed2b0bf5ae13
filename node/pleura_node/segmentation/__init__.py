"""One film, from its pixels to its masks, measurements, SEG and SR."""
