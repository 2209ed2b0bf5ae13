"""From a film to what a radiology department keeps: masks, measurements, DICOM objects and a report."""
