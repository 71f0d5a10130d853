"""Code that the other packages share. None of it is public: it may change in any release."""
