package cli

import (
	"bytes"
	"io"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// holdLogFor is how long a start may take before its log is shown all the same.
const holdLogFor = 15 * time.Second

// upLogger returns the log of berth up. At a terminal the table is to come first
// and stay in sight, so unless a level was asked for, only warnings and errors
// are logged, and they wait until release is called.
func upLogger(cmd *cobra.Command, l logging) (log *slog.Logger, release func()) {
	screen, ok := cmd.ErrOrStderr().(*os.File)
	if !ok || !term.IsTerminal(int(screen.Fd())) || cmd.Flags().Changed("log-level") {
		return l.logger(cmd), func() {}
	}
	held := &heldWriter{out: screen}
	time.AfterFunc(holdLogFor, held.release)
	return l.loggerTo(held, slog.LevelWarn), held.release
}

// heldWriter keeps what is written until it is released.
type heldWriter struct {
	mu       sync.Mutex
	out      io.Writer
	held     bytes.Buffer
	released bool
}

func (w *heldWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.released {
		return w.out.Write(p)
	}
	return w.held.Write(p)
}

func (w *heldWriter) release() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.released = true
	_, _ = w.held.WriteTo(w.out) // a log that cannot be written stops nothing
}
