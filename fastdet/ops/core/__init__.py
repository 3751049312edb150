"""What the operator families share: argument checks, registration with torch, and box arithmetic."""
