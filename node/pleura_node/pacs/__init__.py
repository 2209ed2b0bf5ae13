"""`pleura listen`: films arrive from a PACS by C-STORE, and their SEG and SR go back."""
