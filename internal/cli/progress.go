package cli

import (
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

// withProgress runs work and, if that takes long, says every two seconds that
// it goes on, with the latest detail that work has reported.
func withProgress(w io.Writer, what string, work func(report func(detail string)) error) error {
	var detail atomic.Value
	detail.Store("")
	began, done := time.Now(), make(chan struct{})
	var ticker sync.WaitGroup
	ticker.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(2 * time.Second):
				fmt.Fprintf(w, "%s%s (%s)\n", what, detail.Load(), time.Since(began).Round(time.Second))
			}
		}
	})
	defer ticker.Wait()
	defer close(done)
	return work(func(text string) { detail.Store(": " + text) })
}
