"""The engines that need a vendor's packages, and the array libraries that live on them."""
