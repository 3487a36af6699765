"""Mixed load for a long time, with every answer checked and the server watched for growth."""
