package cli

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/plan"
)

type planFlags struct {
	files          []string
	vars, varFiles []string
	exclude        []string
	strict         bool
	out            output
}

func planCommand() *cobra.Command {
	var f planFlags
	cmd := &cobra.Command{
		Use:   "plan [-f berth.yaml] FILE...",
		Short: "Show which ports manifests would get, and what is wrong with them",
		Long: `Plan reads manifests for Kubernetes, Argo Rollouts, Agones, OpenKruise,
Thundernetes, Nomad, Marathon, Docker Compose and Podman, and builds
kustomizations. It needs no server. FILE is a file, a folder, or - for the
standard input. With -f and no FILE, it plans the workloads of that berth.yaml.
It warns of what looks like a port and was not read, and its last line says how
many files were read and skipped.

It exits with 1 if it finds an error or, with --strict, a warning.`,
		Example: `  berth plan -f berth.yaml gameserver.yaml
  berth plan -f values.yaml -f portranges.yaml fleets/
  berth plan --var http_port=8080 job.nomad.hcl
  berth plan -f berth.yaml --exclude 'testdata' --exclude '**/*.dev.yaml' .
  helm template ./chart | berth plan -f berth.yaml --strict -`,
		Args: cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error { return f.run(cmd, args) },
	}
	cmd.Flags().StringArrayVarP(&f.files, "file", "f", nil, "`FILE` with the ranges: a berth.yaml, or the chart's values and PortRanges (repeatable; without it: default 7000-8000 and sidecar 21000-21255)")
	cmd.Flags().StringArrayVar(&f.vars, "var", nil, "`NAME=VALUE` for a variable of a Nomad job or a Compose file (repeatable)")
	cmd.Flags().StringArrayVar(&f.varFiles, "var-file", nil, "`FILE` of values for Nomad jobs' variables (repeatable)")
	cmd.Flags().StringArrayVar(&f.exclude, "exclude", nil, "leave out the files and folders whose name or path matches `GLOB` (repeatable)")
	cmd.Flags().BoolVar(&f.strict, "strict", false, "fail on warnings too")
	f.out = addOutput(cmd)
	return cmd
}

func (f planFlags) run(cmd *cobra.Command, paths []string) error {
	if len(paths) == 0 && len(f.files) == 0 {
		return usagef("name a manifest, a folder, or - for the standard input")
	}
	for _, pattern := range f.exclude {
		if err := plan.CheckGlob(pattern); err != nil {
			return usagef("--exclude %v", err)
		}
	}
	reader, err := f.reader()
	if err != nil {
		return err
	}
	file := config.File{Ranges: api.DefaultRanges()}
	if len(f.files) > 0 {
		if file, err = loadRanges(f.files, cmd.InOrStdin()); err != nil {
			return err
		}
	}
	set := plan.FromConfig(file)
	if len(paths) > 0 {
		set = plan.Gather(reader, paths, f.exclude, cmd.InOrStdin())
	}
	report := plan.Make(file.Ranges, set, file.Sources...)
	if len(f.files) == 0 {
		report.NoteBuiltInRanges()
	}
	if err := f.print(cmd, report); err != nil {
		return err
	}
	if report.Count(model.Error) > 0 || f.strict && len(report.Findings) > 0 {
		return exitStatus(1)
	}
	return reader.CheckVars()
}

func (f planFlags) reader() (*manifest.Reader, error) {
	vars := map[string]string{}
	for _, pair := range f.vars {
		name, value, ok := strings.Cut(pair, "=")
		if !ok || name == "" {
			return nil, usagef("--var %q is not NAME=VALUE", pair)
		}
		vars[name] = value
	}
	return manifest.NewReader(manifest.Options{Vars: vars, VarFiles: f.varFiles, Environ: os.Environ()})
}

// print writes the report, and what could not be read to the standard error.
func (f planFlags) print(cmd *cobra.Command, report plan.Report) error {
	if err := f.out.print(cmd, report, func(t *table) { fillPlan(t, report) }); err != nil {
		return err
	}
	var text strings.Builder
	for _, finding := range slices.Concat(report.Findings, report.Notes) {
		if finding.Code == model.Unreadable {
			printFinding(cmd.ErrOrStderr(), finding)
		} else {
			printFinding(&text, finding)
		}
	}
	if f.out.isJSON() {
		return nil
	}
	if text.Len() > 0 {
		text.WriteByte('\n')
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "\n%s%s with ports, %s, %s; %s read, %d skipped\n", &text,
		countOf(len(report.Workloads), "workload"), countOf(report.Count(model.Error), "error"), countOf(report.Count(model.Warning), "warning"),
		countOf(report.Files.Read, "file"), report.Files.Skipped)
	return err
}

func printFinding(w io.Writer, f model.Finding) {
	line := fmt.Sprintf("%s: %s: %s [%s]", f.Source, f.Severity, f.Message, f.Code)
	fmt.Fprintln(w, strings.Join(strings.FieldsFunc(line, unicode.IsControl), " "))
}

func countOf(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

func fillPlan(t *table, report plan.Report) {
	if len(report.Workloads) > 0 {
		t.row("WORKLOAD", "NAMES", "PROTOCOL", "POLICY", "HOST PORT", "TARGET", "RANGE", "REACHABLE BY", "PER NODE")
	}
	for _, w := range report.Workloads {
		perNode := "any"
		if w.PerNode != nil {
			perNode = strconv.Itoa(*w.PerNode)
		}
		for _, p := range w.Ports {
			target := ""
			if p.TargetPort != 0 {
				target = strconv.Itoa(int(p.TargetPort))
			}
			t.row(w.Name, strings.Join(p.Names(), ", "), p.Protocol, p.Policy, p.HostPorts(), target, p.Range, p.Audience, perNode)
		}
	}
}
