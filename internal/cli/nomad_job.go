package cli

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	nomad "github.com/berth/berth/internal/platform/nomad/adapter"
	"github.com/berth/berth/internal/yamldoc"
)

// nomadJob is the job that "berth nomad rewrite" and "run" work on.
type nomadJob struct {
	*nomadFlags
	input    nomad.Input
	rewriter nomad.Rewriter
	job      *nomad.Job
	report   nomad.Report
}

func (f *nomadFlags) addJob(cmd *cobra.Command) *nomadJob {
	j := &nomadJob{nomadFlags: f}
	f.addFile(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.namespace, "namespace", "", "`NAMESPACE` of a job that names none (default $NOMAD_NAMESPACE)")
	flags.StringArrayVar(&j.input.Vars, "var", nil, "`NAME=VALUE` for a variable of the job (repeatable)")
	flags.StringArrayVar(&j.input.VarFiles, "var-file", nil, "`FILE` of values for the job's variables (repeatable)")
	return j
}

func (f *nomadFlags) rewriteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rewrite [-f berth.yaml] JOB",
		Short: "Print a job as JSON, with its ports in their ranges",
		Long: `Rewrite takes a job in HCL or JSON, or - for the standard input, and changes only
its ports. It says on the standard error what it changed.

A sidecar in a range that Berth allocates gets one number, which is reserved on
every node until the job is purged. That needs Berth's server, even with -f.`,
		Example: "  berth nomad rewrite -f berth.yaml job.nomad.hcl | nomad job run -json -",
		Args:    cobra.ExactArgs(1),
	}
	j := f.addJob(cmd)
	cmd.Flags().BoolVar(&j.rewriter.DryRun, "dry-run", false, "reserve nothing, and show the numbers that are free now")
	cmd.RunE = f.connected(func(call nomadCall, args []string) error {
		if err := j.rewrite(call, args[0]); err != nil {
			return err
		}
		if j.rewriter.DryRun {
			call.PrintErrln("This was a dry run: nothing was reserved.")
		}
		return printJSON(call.OutOrStdout(), j.job)
	})
	return cmd
}

func (f *nomadFlags) runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [-f berth.yaml] JOB",
		Short: "Rewrite a job and submit it",
		Long: `Run rewrites a job as "berth nomad rewrite" does, submits it, and waits for the
scheduler. It exits with 1 if a group could not be placed; Nomad keeps the job
and goes on trying. Like the proxy, it refuses a job whose ports could not be
opened now.`,
		Example: `  berth nomad run job.nomad.hcl
  berth nomad run --namespace games --var image=arena:2 --detach arena.nomad.hcl`,
		Args: cobra.ExactArgs(1),
	}
	j := f.addJob(cmd)
	j.rewriter.Submits = true
	detach := cmd.Flags().Bool("detach", false, "do not wait for the scheduler")
	index := cmd.Flags().Uint64("check-index", 0, "submit only if the job's modify index is `N`; 0 means only if it is new")
	cmd.RunE = f.connected(func(call nomadCall, args []string) error {
		if !cmd.Flags().Changed("check-index") {
			index = nil
		}
		if err := j.rewrite(call, args[0]); err != nil {
			return err
		}
		submission, err := j.submit(call, index)
		if err != nil || *detach || submission.EvalID == "" {
			return err
		}
		return j.awaitScheduler(call, submission)
	})
	return cmd
}

func (j *nomadJob) read(call nomadCall, path string) (err error) {
	for _, pair := range j.input.Vars {
		if strings.Index(pair, "=") < 1 {
			return usagef("--var %q is not NAME=VALUE", pair)
		}
	}
	j.input.Program, _ = exec.LookPath("nomad") // without it, Nomad's API reads HCL
	if path == "-" {
		j.input.Text, err = yamldoc.ReadAll(call.InOrStdin())
		return err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() {
		j.input.Path, _ = filepath.Abs(path) // without it, Nomad is given the text
	}
	j.input.Text, err = yamldoc.ReadFile(path)
	return err
}

func (j *nomadJob) rewrite(call nomadCall, path string) (err error) {
	if err := j.read(call, path); err != nil {
		return err
	}
	if j.job, err = call.nomad.Read(call.Context(), j.input); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	j.rewriter.Berth, j.rewriter.Cluster = call.berth, j.cluster
	if j.rewriter.Ranges, err = j.ranges(call); err != nil {
		return err
	}
	if j.rewriter.Submits {
		warnings, err := nomad.Gate{Berth: call.berth, Cluster: j.cluster, Region: j.nomadConfig().Region}.Check(call.Context(), j.job, j.rewriter.Ranges)
		if call.warn(warnings...); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	if j.report, err = j.rewriter.Rewrite(call.Context(), j.job); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for _, change := range j.report.Changes {
		call.PrintErrln(change)
	}
	if len(j.report.Changes) == 0 {
		call.PrintErrf("job %q needs no change\n", j.job.ID())
	}
	call.warn(j.report.Warnings...)
	return nil
}

func (j *nomadJob) submit(call nomadCall, checkIndex *uint64) (nomad.Submission, error) {
	s, err := call.nomad.Submit(call.Context(), j.job, checkIndex)
	if nomad.Refused(err) {
		err = errors.Join(err, j.rewriter.Undo(call.Context(), j.report))
	}
	if err != nil {
		return s, fmt.Errorf("submitting job %q to Nomad: %w", j.job.ID(), err)
	}
	if s.Warnings != "" {
		call.warn("Nomad says: " + strings.TrimSpace(s.Warnings))
	}
	line := fmt.Sprintf("job %q is submitted", j.job.ID())
	if s.EvalID != "" {
		line += "; evaluation " + s.EvalID
	}
	_, err = fmt.Fprintln(call.OutOrStdout(), line)
	return s, err
}

func (j *nomadJob) awaitScheduler(call nomadCall, s nomad.Submission) error {
	unplaced, err := call.nomad.Unplaced(call.Context(), j.job, s)
	if err != nil {
		return fmt.Errorf("waiting for evaluation %s: %w", s.EvalID, err)
	}
	if len(unplaced) > 0 {
		return fmt.Errorf("not all of job %q could be placed, and Nomad goes on trying:\n%s", j.job.ID(), strings.Join(unplaced, "\n"))
	}
	_, err = fmt.Fprintf(call.OutOrStdout(), "it is scheduled; follow it with: nomad job status %s\n", j.job.ID())
	return err
}
