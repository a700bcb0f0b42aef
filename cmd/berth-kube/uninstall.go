package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	kube "github.com/berth/berth/internal/platform/kube/adapter"
)

// uninstallWithin is below Helm's default timeout, so that the Job can say what is left.
const uninstallWithin = 4 * time.Minute

func uninstallCommand() *cobra.Command {
	o := options{logFormat: "text"}
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove the PortRanges' finalizers, and the Nodes' capacity and taints",
		Long: `Uninstall clears what berth-kube has put on the cluster's objects. Stop every
replica first. The Helm chart runs it at an uninstall, where it also waits until
each node's agent is retired.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := o.uninstall(cmd.Context()); err != nil {
				return failure{err}
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&o.kubeconfig, "kubeconfig", "", kubeconfigUsage)
	cmd.Flags().StringVar(&o.namespace, "namespace", "berth", "`NAME` of the chart's namespace")
	return cmd
}

func (o *options) uninstall(ctx context.Context) error {
	log, err := o.logger()
	if err != nil {
		return err
	}
	cluster, err := o.cluster()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, uninstallWithin)
	defer cancel()
	return kube.Uninstall(ctx, cluster, o.namespace, log)
}

// idleCommand is for the chart. A DaemonSet's Pod needs a container that stays, and the image has no sleep.
func idleCommand() *cobra.Command {
	return &cobra.Command{Use: "idle", Hidden: true, Args: cobra.NoArgs, Run: func(cmd *cobra.Command, _ []string) { <-cmd.Context().Done() }}
}
