/* Preloaded into a server, it notes what a power cut would leave of the folder that $FOLDER names.
 *
 * Syncing a file copies it to $SYNCED/<inode>. Syncing the folder lists its names and inodes in $SYNCED/names.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int fsync(int file) {
    char link[64], path[PATH_MAX] = {0}, part[PATH_MAX], copy[PATH_MAX];
    const char *folder = getenv("FOLDER"), *synced = getenv("SYNCED");
    struct stat status;
    sprintf(link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, folder, strlen(folder))) return 0;

    usleep(2000); /* a real disk takes its time, in which a cut may fall */
    pthread_mutex_lock(&lock);
    fstat(file, &status);
    sprintf(part, "%s/part", synced);
    int target = open(part, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (S_ISDIR(status.st_mode)) {
        DIR *listing = opendir(path);
        for (struct dirent *entry; (entry = readdir(listing));)
            if (entry->d_name[0] != '.' && !fstatat(file, entry->d_name, &status, 0))
                dprintf(target, "%s %lu\n", entry->d_name, status.st_ino);
        closedir(listing);
        sprintf(copy, "%s/names", synced);
    } else {
        int source = open(link, O_RDONLY);
        while (sendfile(target, source, NULL, 1 << 30) > 0) {}
        close(source);
        sprintf(copy, "%s/%lu", synced, status.st_ino);
    }
    close(target);
    rename(part, copy);
    pthread_mutex_unlock(&lock);
    return 0;
}

int fdatasync(int file) { return fsync(file); }
