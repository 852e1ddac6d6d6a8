"""What a reward may ask to see of the policy's insides. To add a signal, write a `Tap` and list it in `TAPS`."""
