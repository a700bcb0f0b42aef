// Package nft keeps a node's rules in the kernel, as one nftables table, and
// reads them back. It needs Linux.
package nft
