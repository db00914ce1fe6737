"""The protocols that clients speak. Each makes a `GenerateRequest` and formats replies."""
