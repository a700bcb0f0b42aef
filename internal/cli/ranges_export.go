package cli

import (
	"io"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/plan"
	kube "github.com/berth/berth/internal/platform/kube/manifest"
)

func rangesExportCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "export FILE...",
		Short: "Print the Helm values of Agones from Berth's ranges",
		Long: `Export prints the ranges that have managedBy: agones as values for Agones' Helm
chart. It needs no server. FILE is a berth.yaml, the values of Berth's chart,
PortRanges, or - for the standard input.`,
		Example: `  berth ranges export values.yaml > agones-ports.yaml
  berth ranges export values.yaml portranges.yaml`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			file, err := loadRanges(args, cmd.InOrStdin())
			if err != nil {
				return err
			}
			return kube.ExportRanges(cmd.OutOrStdout(), file.Ranges)
		},
	}
}

// loadRanges reads one berth.yaml, or the files in which a Kubernetes cluster has its ranges.
func loadRanges(paths []string, stdin io.Reader) (config.File, error) {
	inputs := make([]kube.Input, len(paths))
	for i, path := range paths {
		var err error
		if inputs[i].Name, inputs[i].Data, err = plan.ReadInput(path, stdin); err != nil {
			return config.File{}, err
		}
	}
	if len(inputs) == 1 && !kube.IsOfCluster(inputs[0]) {
		return config.ParseIn(filepath.Dir(paths[0]), inputs[0].Name, inputs[0].Data)
	}
	return kube.ClusterRanges(inputs)
}
