package cli

import "github.com/spf13/cobra"

func workloadCommands() []*cobra.Command { return nil }
