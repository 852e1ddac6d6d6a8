"""Rewards for how a mixture-of-experts model routes its tokens."""
