package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/wait"
)

func backupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Save all state to a file",
		Long: `Save all state, as of one moment, to a file or with - to standard output. It
asks a running server, or with --data or --etcd reads the store itself. The file
holds the tokens' hashes and the mesh CA's key, so keep it as a secret.`,
		Example: "  berth backup berth.backup\n  berth backup --data /var/lib/berth berth.backup",
		Args:    cobra.ExactArgs(1),
	}
	conn, storeFlags := addConnection(cmd), addStoreFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		var file bytes.Buffer
		err := withProgress(cmd.ErrOrStderr(), "reading the state", func(func(string)) error { return fetchBackup(ctx, conn, storeFlags, &file) })
		if err != nil {
			return err
		}
		// A backup that cannot be restored must not replace one that can.
		backup, err := store.ReadBackup(bytes.NewReader(file.Bytes()))
		if err != nil {
			return err
		}
		if args[0] == "-" {
			_, err = file.WriteTo(cmd.OutOrStdout())
		} else {
			err = disk.Replace(args[0], 0o600, file.Bytes())
		}
		if err == nil {
			fmt.Fprintf(cmd.ErrOrStderr(), "saved %s\n", backupSummary(backup))
		}
		return err
	}
	return cmd
}

func fetchBackup(ctx context.Context, conn *connection, storeFlags *storeFlags, w io.Writer) error {
	if !storeFlags.given() {
		berth, err := conn.client()
		if err != nil {
			return err
		}
		return conn.advise(berth.Backup(ctx, w))
	}
	if storeFlags.dir != "" && !store.HasData(storeFlags.dir) {
		return fmt.Errorf("%s holds no data of Berth's", storeFlags.dir)
	}
	st, err := storeFlags.reach(ctx)
	if err != nil {
		return err
	}
	defer st.Close()
	backup, err := st.Backup(ctx)
	if err != nil {
		return err
	}
	return backup.Encode(w)
}

// reach opens the store for one job, and fails if it does not answer.
func (f *storeFlags) reach(ctx context.Context) (*store.Store, error) {
	st, err := f.open(ctx, slog.New(slog.DiscardHandler))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	_, err = st.Head(ctx)
	for err != nil && f.dir != "" && wait.For(ctx, 100*time.Millisecond) { // a member has yet to find its leader
		_, err = st.Head(ctx)
	}
	if err != nil {
		st.Close()
		if f.dir != "" {
			return nil, fmt.Errorf("this is one of several servers, and too few of the others answer; start them, or start this one and run berth servers recover: %w", err)
		}
		return nil, fmt.Errorf("cannot reach the store; check --etcd and its TLS files: %w", err)
	}
	return st, nil
}

func backupSummary(b *store.Backup) string {
	return fmt.Sprintf("the state of %s (ranges: %d, nodes: %d, claims: %d, tokens: %d)", b.Origin.Time.Format(time.RFC3339),
		b.Count(ledger.KindRange), b.Count(ledger.KindNode), b.Count(ledger.KindClaim), b.Count(ledger.KindToken))
}

func restoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore FILE (--data DIR | --etcd URL,...)",
		Short: "Put a backup into an embedded or external etcd",
		Long: `Put a backup into an embedded or external etcd, whichever kind it came from.
For --data, stop the server first; servers on an external etcd may keep running.

A backup does not know the claims that were made after it. So each node then
takes no new claims until its agent or adapter has reported what it holds, which
they do by themselves. For other nodes, see berth nodes recover.`,
		Example: "  berth restore berth.backup --data /var/lib/berth\n  berth restore berth.backup --etcd https://etcd-1:2379 --etcd-ca-file etcd-ca.pem --force",
		Args:    cobra.ExactArgs(1),
	}
	storeFlags := addStoreFlags(cmd)
	force := cmd.Flags().Bool("force", false, "replace the data that the store holds")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		backup, err := readBackup(cmd, args[0])
		if err != nil {
			return err
		}
		st, err := storeFlags.reach(ctx)
		if err != nil {
			return err
		}
		defer st.Close()
		err = withProgress(cmd.ErrOrStderr(), "restoring", func(report func(string)) error {
			return st.Restore(ctx, backup, *force, func(done int) { report(fmt.Sprintf("%d of %d records", done, len(backup.Records))) })
		})
		if errors.Is(err, store.ErrNotEmpty) {
			return fmt.Errorf("%w; nothing was changed; back it up, then add --force to replace it", err)
		} else if err != nil {
			return err
		}
		fmt.Fprintf(cmd.OutOrStdout(), "restored %s\nNodes take new claims once they have reported what they hold; see: berth nodes\n", backupSummary(backup))
		return nil
	}
	return cmd
}

func readBackup(cmd *cobra.Command, path string) (*store.Backup, error) {
	in := cmd.InOrStdin()
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer func() { _ = file.Close() }() // only read
		in = file
	}
	backup, err := store.ReadBackup(in)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return backup, nil
}
