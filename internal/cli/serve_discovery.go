package cli

import "github.com/spf13/cobra"

type discoveryFlags struct{}

func addDiscoveryFlags(*cobra.Command) *discoveryFlags { return &discoveryFlags{} }

// listen opens the listeners, before the store is opened.
func (f *discoveryFlags) listen(*serving) (xdsAddress string, err error) { return "", nil }

// serve answers on them, once the registry and the API exist.
func (f *discoveryFlags) serve(*serving) error { return nil }
