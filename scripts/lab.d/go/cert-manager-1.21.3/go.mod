// Only its CRDs are used. Its programs are modules of their own, which cannot be had by name.
module lab/cert-manager

go 1.26.0

require github.com/cert-manager/cert-manager v1.21.3
