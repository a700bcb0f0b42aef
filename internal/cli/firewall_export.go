package cli

import (
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/ports"
)

func firewallExportCommand() *cobra.Command {
	var labels labelsFlag
	cmd := &cobra.Command{
		Use:   "export --format aws|gcp|nft|ufw|firewalld",
		Short: "Write the ranges as rules for another firewall",
		Long: `Export writes the ranges of a server, or of a file, as Terraform JSON for an AWS
security group or for Google Cloud, as a file for nft -f, or as a shell script of
commands for ufw or firewalld. These know nothing of claims: a range's sources
may reach all of its ports. Named sources are written as the networks that they
have now, less what the range denies. A warning names whatever is left out.`,
		Example: `  berth firewall export --format aws -f berth.yaml > berth.tf.json
  berth firewall export --format nft --label pool=edge | sudo nft -f -
  berth firewall export --format ufw -f berth.yaml | sudo sh
  berth firewall export --format firewalld --zone public --zone internal | sudo sh`,
		Args: cobra.NoArgs,
	}
	format := addChoice(cmd, "format", "", "what to write", "nft", "aws", "gcp", "ufw", "firewalld")
	file := cmd.Flags().StringP("file", "f", "", "take the ranges from a berth.yaml `FILE`, not from a server")
	cmd.Flags().Var(&labels, "label", "a label of the nodes that the rules are for; repeatable")
	all := cmd.Flags().Bool("all", false, "take every range, whichever nodes it is on")
	zones := cmd.Flags().StringSlice("zone", nil, "write firewalld's commands for these `ZONE`s (default its default zone)")
	cmd.MarkFlagsMutuallyExclusive("label", "all")
	_ = cmd.MarkFlagRequired("format") // the flag exists
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		if cmd.Flags().Changed("zone") && (format.value != "firewalld" || len(*zones) == 0) {
			return usagef("--zone takes the name of a zone, and goes with --format firewalld")
		}
		for _, zone := range *zones {
			if err := export.CheckZone(zone); err != nil {
				return usagef("--zone: %v", err)
			}
		}
		from, err := readExported(cmd, berth, *file)
		if err != nil {
			return err
		}
		guards, err := export.Guards(from.ranges, api.Labels(labels), *all)
		if err != nil {
			return err
		}
		guards, inexact, err := export.Expand(guards, from.sources, export.CapacityOf(format.value))
		if err != nil {
			return err
		}
		write := map[string]func(io.Writer, []export.Range) ([]string, error){
			"aws": export.AWS, "gcp": export.GCP, "nft": export.NFT, "ufw": export.UFW,
			"firewalld": func(w io.Writer, guards []export.Range) ([]string, error) {
				return export.Firewalld(w, guards, *zones)
			},
		}[format.value]
		leftOut, err := accessLeftOut(cmd, berth, from.ranges, *file == "")
		if err != nil {
			return err
		}
		warnings, err := write(cmd.OutOrStdout(), guards)
		for _, warning := range slices.Concat(warnings, inexact, from.ownSourcesLeftOut(guards), leftOut) {
			fmt.Fprintln(cmd.ErrOrStderr(), "berth: warning:", warning)
		}
		return err
	})
	return cmd
}

// exported is what an export is made from.
type exported struct {
	ranges  ports.Ranges
	sources api.NamedSources
	// claims stand for the workloads, if these come from a file.
	claims []api.Claim
}

// readExported reads a file, or without one asks the servers.
func readExported(cmd *cobra.Command, berth *client.Client, file string) (e exported, err error) {
	if file != "" {
		cfg, err := readConfig(cmd, file)
		for _, w := range cfg.Workloads {
			e.claims = append(e.claims, api.Claim{Name: w.Name, Ports: w.Ports})
		}
		e.ranges, e.sources = cfg.Ranges, api.SourcesByName(cfg.Sources)
		return e, err
	}
	if e.ranges, err = berth.Ranges(cmd.Context()); err != nil {
		return e, err
	}
	if e.claims, err = berth.Claims(cmd.Context(), api.ClaimFilter{}); err != nil && api.CodeOf(err) != api.CodeForbidden {
		return e, err
	}
	var names []string
	for _, r := range e.ranges {
		names = append(names, r.SourceNames()...)
	}
	e.sources, err = berth.SourcesNamed(cmd.Context(), names)
	return e, err
}

// ownSourcesLeftOut names, for each of the ranges, a port in it that has its own sources.
func (e exported) ownSourcesLeftOut(guards []export.Range) (warnings []string) {
	example := map[string]string{}
	for _, c := range e.claims {
		for _, given := range c.Ports {
			if p, err := given.Normalize(); err == nil && len(p.Allow) > 0 {
				r, _ := ports.RangeFor(e.ranges, p) // one that does not fit is in no range here
				example[r.Name] = fmt.Sprintf("%s:%s, which is for %s", c.Name, p.Name, api.Audience(p.Allow))
			}
		}
	}
	for _, g := range guards {
		if port := example[g.Name]; port != "" {
			warnings = append(warnings, fmt.Sprintf("these rules let all sources of range %q reach the ports that have their own, such as %s; only agents enforce those", g.Name, port))
		}
	}
	return warnings
}

// accessLeftOut names what only an agent enforces. A file has no grants or bans.
func accessLeftOut(cmd *cobra.Command, berth *client.Client, ranges []api.Range, fromServer bool) (warnings []string, err error) {
	var grants []api.Grant
	var bans []api.Ban
	if fromServer {
		if grants, err = berth.Grants(cmd.Context(), ""); err == nil {
			bans, err = berth.Bans(cmd.Context())
		}
		if api.CodeOf(err) == api.CodeForbidden {
			return []string{"this leaves out any grants and bans, which this token may not read"}, nil
		}
	}
	if len(bans) > 0 {
		warnings = append(warnings, "this leaves out the bans, which only agents enforce")
	}
	for _, r := range ranges {
		if r.PerSource != (api.PerSource{}) {
			warnings = append(warnings, fmt.Sprintf("this leaves out the perSource limits of range %q, which only agents enforce", r.Name))
		}
	}
	if len(grants) > 0 || slices.ContainsFunc(ranges, func(r api.Range) bool { return r.Grantable > 0 }) {
		warnings = append(warnings, "this leaves out grants, so a caller who has one is still stopped by these rules")
	}
	return warnings, err
}
