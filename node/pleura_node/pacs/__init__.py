"""`pleura listen`: films arrive from a PACS by C-STORE, and their SEG, SR and overlay go back."""
