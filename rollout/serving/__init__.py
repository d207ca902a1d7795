"""The engine as a service: replicas on their ranks, and OpenAI's protocol in front of them."""
