package cli

import (
	"bytes"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/platform/kube/manifest/fold"
	"github.com/berth/berth/internal/platform/kube/manifest/kustomize"
	"github.com/berth/berth/internal/yamldoc"
)

func foldCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fold [-w | --check] [FILE...]",
		Short: "Fold a container port's further names into an annotation",
		Long: `Argo Rollouts and server-side apply reject two names on one container port.
Fold keeps the first, moves the others to the Pod template's annotation
` + kube.AliasAnnotation + `, and prints the YAML with the rest untouched. In a
namespace that has opted in, berth-kube restores the names on the Pods.

With kustomize, fold the source files with -w: a strategic-merge patch drops
one of the two names before anything later can fold them.

Without a FILE, or for -, it reads the standard input.`,
		Example: `  berth fold rollout.yaml | kubectl apply --server-side -f -
  helm template ./chart | berth fold
  berth fold -w base/*.yaml
  berth fold --check base/*.yaml`,
		Args: cobra.ArbitraryArgs,
	}
	write := cmd.Flags().BoolP("write", "w", false, "change the files in place, and list those that changed")
	check := cmd.Flags().Bool("check", false, "change nothing; list the files that need folding, and exit 1 if there are any")
	cmd.MarkFlagsMutuallyExclusive("write", "check")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		if len(names) == 0 {
			names = []string{"-"}
		}
		if *write && slices.Contains(names, "-") {
			return usagef("-w changes files; name them, or leave -w out to fold the standard input")
		}
		// All are read first. Half of a stream, piped to a command that prunes, would delete the rest.
		files := make([]foldedFile, len(names))
		for i, name := range names {
			var err error
			files[i], err = foldFile(cmd, name)
			if err != nil {
				return err
			}
		}
		if !*write && !*check {
			return printFolded(cmd, files)
		}
		files = slices.DeleteFunc(files, func(f foldedFile) bool { return !f.changed })
		for _, f := range files {
			if *write {
				if err := f.save(); err != nil {
					return err
				}
			}
			fmt.Fprintln(cmd.OutOrStdout(), f.name)
			if by := kustomize.PatchedBy(f.name); by != "" {
				fmt.Fprintf(cmd.ErrOrStderr(), "warning: %s is a patch of %s, so its annotation %s replaces the base's; once it is folded, add the base's aliases to it\n", f.name, by, kube.AliasAnnotation)
			}
		}
		if *check && len(files) > 0 {
			return fmt.Errorf("%s to fold; run: berth fold -w FILE", countOf(len(files), "file"))
		}
		return nil
	}
	return cmd
}

type foldedFile struct {
	name    string
	text    []byte
	changed bool
}

func foldFile(cmd *cobra.Command, name string) (f foldedFile, err error) {
	var data []byte
	if name == "-" {
		name = "standard input"
		data, err = yamldoc.ReadAll(cmd.InOrStdin())
	} else {
		data, err = yamldoc.ReadFile(name)
	}
	if err != nil {
		return f, err
	}
	f.name = name
	f.text, err = fold.Stream(name, data)
	if err != nil {
		return f, err
	}
	// Another encoding alone is no change.
	before, err := yamldoc.Exact(name, data)
	f.changed = !bytes.Equal(before, bytes.TrimPrefix(f.text, []byte(fold.ByteOrderMark)))
	return f, err
}

// save keeps the file's owner and mode, and a link to it.
func (f foldedFile) save() error {
	path, err := filepath.EvalSymlinks(f.name)
	if err != nil {
		return err
	}
	return disk.Renew(path, 0o600, f.text)
}

func printFolded(cmd *cobra.Command, files []foldedFile) error {
	var out []byte
	for _, f := range files {
		if len(out) > 0 {
			out = append(bytes.TrimSuffix(out, []byte("\n")), "\n---\n"...)
			f.text = bytes.TrimPrefix(f.text, []byte(fold.ByteOrderMark))
		}
		out = append(out, f.text...)
	}
	_, err := cmd.OutOrStdout().Write(out)
	return err
}
