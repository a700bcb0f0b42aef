package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
)

// Backup writes a consistent copy of the cluster's state to w. It holds the
// mesh CA's private key, so keep it as a secret.
func (c *Client) Backup(ctx context.Context, w io.Writer) error {
	for attempt := 1; ; attempt++ {
		server := c.current.Load()
		resp, err := c.send(ctx, c.servers[server], http.MethodGet, "/v1/backup", nil)
		if f, retry := errors.AsType[*failure](err); retry {
			if c.passOver(server); attempt < len(c.servers) {
				continue
			}
			return giveUp(f, false)
		} else if err != nil {
			return err
		}
		_, err = io.Copy(w, resp.Body)
		if err = errors.Join(err, resp.Body.Close()); err != nil {
			return fmt.Errorf("the backup is incomplete: %w", err)
		}
		return nil
	}
}
