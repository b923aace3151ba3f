"""Fourier transforms. The dimensions that are transformed stay whole, and the others divide."""

from tf_dtensor_rewrite.rules.rule import register_rule

register_rule("FFT IFFT RFFT IRFFT", "..._->..._")
register_rule("FFT2D IFFT2D RFFT2D IRFFT2D", "...__->...__")
register_rule("FFT3D IFFT3D RFFT3D IRFFT3D", "...___->...___")
