package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/node/up"
	"github.com/berth/berth/internal/systemd"
)

// diagnosis is the output of "berth doctor".
type diagnosis struct {
	Findings []doctor.Finding `json:"findings"`
	// Skipped lists the checks that could not be made.
	Skipped []string `json:"skipped"`
}

func (d *diagnosis) examine(host doctor.Host) {
	findings, skipped := host.Examine()
	d.Findings, d.Skipped = append(d.Findings, findings...), append(d.Skipped, skipped...)
}

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Find what is wrong with the cluster and with this host",
		Long: `Doctor checks the nodes and ranges that the servers know. On a node it also
checks the kernel: ephemeral ports, other programs in a range, forwarding, and,
as root, other firewalls. As the user of berth up, it finds the workloads that do
not keep running. Where berth.service is in use, it reads the file that the next
start will read. With -f it checks this host against a file, and needs no
server. It changes nothing. The exit status is 1 if it finds an error.`,
		Example: "  sudo berth doctor\n  sudo berth doctor -f berth.yaml",
		Args:    cobra.NoArgs,
	}
	file := cmd.Flags().StringP("file", "f", "", "check this host against the ranges of a berth.yaml `FILE`")
	node := cmd.Flags().String("node", "", "the `NODE` that this host is (default: the local agent's)")
	strict := cmd.Flags().Bool("strict", false, "also fail on warnings")
	cmd.MarkFlagsMutuallyExclusive("file", "node")
	out := addOutput(cmd)
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) (err error) {
		d := diagnosis{Findings: []doctor.Finding{}, Skipped: []string{}}
		if *file != "" {
			err = d.ofFile(cmd, *file)
		} else {
			d.ofPackagedFile(cmd.Context())
			err = d.ofCluster(cmd.Context(), berth, *node)
			if api.CodeOf(err) == api.CodeUnavailable && slices.ContainsFunc(d.Findings, isBrokenFile) { // which is why no server runs
				d.Skipped, err = append(d.Skipped, "the rest, since no server answers"), nil
			}
		}
		if err != nil {
			return err
		}
		if out.isJSON() {
			err = printJSON(cmd.OutOrStdout(), d)
		} else {
			d.print(cmd.OutOrStdout())
		}
		if err == nil && slices.ContainsFunc(d.Findings, func(f doctor.Finding) bool { return *strict || f.Severity == doctor.Error }) {
			return exitStatus(1)
		}
		return err
	})
	return cmd
}

func (d *diagnosis) ofFile(cmd *cobra.Command, file string) error {
	cfg, err := readConfig(cmd, file)
	if err != nil {
		return err
	}
	for i := range cfg.Ranges {
		cfg.Ranges[i].Nodes = nil // this host has no labels yet
	}
	d.examine(doctor.Host{Node: api.Node{Address: agent.DefaultAddress()}, Ranges: cfg.Ranges})
	d.ofPrograms(cfg, file)
	return nil
}

// packagedFile is the berth.yaml of berth.service.
const packagedFile = "/etc/berth/berth.yaml"

func isBrokenFile(f doctor.Finding) bool { return f.Code == "file_broken" }

// ofPackagedFile finds a mistake that would keep berth.service from starting,
// while the one that runs still has the file as it was.
func (d *diagnosis) ofPackagedFile(ctx context.Context) {
	if unit := systemd.Units(ctx, "berth.service")["berth.service"]; !unit.Enabled && !unit.Wanted() {
		return
	}
	cfg, err := config.Load(packagedFile)
	if err == nil {
		_, err = up.NewPlan(cfg, packagedFile, agent.DefaultNodeName())
	}
	switch {
	case errors.Is(err, fs.ErrPermission):
		d.Skipped = append(d.Skipped, fmt.Sprintf("%v; run doctor with sudo", err))
	case err != nil:
		d.Findings = append(d.Findings, doctor.Finding{
			Severity: doctor.Error, Code: "file_broken", Message: fmt.Sprintf("berth.service cannot start with its file: %v", err),
			Fix: "correct " + packagedFile + "; until then a start fails, and the last good rules stay in force",
		})
	default:
		d.ofPrograms(cfg, packagedFile)
	}
}

func (d *diagnosis) ofPrograms(cfg config.File, file string) {
	checkProgram := func(w config.Workload) error { return runner.CheckProgram(w, filepath.Dir(file)) }
	d.Findings = append(d.Findings, doctor.Programs(cfg.Workloads, checkProgram)...)
}

func (d *diagnosis) ofCluster(ctx context.Context, berth *client.Client, local string) error {
	nodes, err := berth.Nodes(ctx)
	if api.CodeOf(err) == api.CodeUnavailable {
		return fmt.Errorf("%w\nTo check this host without a server: berth doctor -f berth.yaml", err)
	} else if err != nil {
		return err
	}
	if here, ok := agent.ReadLocal(); local == "" && ok && slices.ContainsFunc(nodes, func(n api.Node) bool { return n.Name == here.Node }) {
		local = here.Node
	}
	usage, err := berth.Usage(ctx, "")
	if api.CodeOf(err) == api.CodeForbidden && len(nodes) > 0 { // the token is limited to some nodes
		usage, err = berth.Usage(ctx, nodes[0].Name)
	}
	if err != nil {
		return err
	}
	ranges, err := berth.Ranges(ctx)
	if err != nil {
		return err
	}
	d.Findings = append(d.Findings, doctor.Cluster(nodes, ranges, usage, local)...)
	findings, skipped := doctor.Claims(ctx, berth, nodes)
	d.Findings, d.Skipped = append(d.Findings, findings...), append(d.Skipped, skipped...)
	for _, check := range []func(context.Context, *client.Client) ([]doctor.Finding, []string){doctor.Bans, doctor.Groups, doctor.Sources, doctor.Adapters, doctor.Servers, doctor.NomadJobs, doctor.ContainerLabels} {
		findings, skipped = check(ctx, berth)
		d.Findings, d.Skipped = append(d.Findings, findings...), append(d.Skipped, skipped...)
	}
	info, err := berth.Info(ctx)
	if err != nil {
		return err
	}
	if _, err := berth.Info(client.AsAgent(ctx)); err != nil {
		d.Findings = append(d.Findings, doctor.Finding{Severity: model.Error, Code: "server_too_old", Message: err.Error(), Fix: "upgrade the servers; until then, doctor cannot see all that is wrong"})
	}
	if info.Node != "" { // only the server of a berth up has one
		findings, skipped = up.Examine(ctx, info.Node)
		d.Findings, d.Skipped = append(d.Findings, findings...), append(d.Skipped, skipped...)
	}
	if local == "" {
		d.Skipped = append(d.Skipped, "this host: no agent of the cluster runs here; if it is a node, give --node")
		return nil
	}
	view, err := nodeView(ctx, berth, local)
	if err != nil {
		return err
	}
	grants, err := berth.Grants(ctx, "")
	if err != nil {
		d.Skipped = append(d.Skipped, fmt.Sprintf("the grants: %v", err))
	}
	grants = slices.DeleteFunc(grants, func(g api.Grant) bool { return !slices.ContainsFunc(view.Claims, g.Covers) })
	d.examine(doctor.Host{Node: view.Node, Ranges: view.Ranges, Claims: view.Claims, Grants: grants})
	return nil
}

func (d *diagnosis) print(w io.Writer) {
	for _, f := range d.Findings {
		fmt.Fprintf(w, "%s: %s [%s]\n  fix: %s\n", f.Severity, printable(f.Message), f.Code, f.Fix)
	}
	for _, why := range d.Skipped {
		fmt.Fprintf(w, "not checked: %s\n", why)
	}
	if len(d.Findings) == 0 && len(d.Skipped) > 0 {
		fmt.Fprintln(w, "Found nothing wrong in what was checked.")
	} else if len(d.Findings) == 0 {
		fmt.Fprintln(w, "Found nothing wrong.")
	}
}
