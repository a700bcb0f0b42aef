//go:build !linux

package cli_test

// giveUpTheFirewall has nothing to do on a system that has none.
func giveUpTheFirewall() {}
